"""What is computed on the way into a product, reduction or scan: analyses, and the rewrites that they allow."""
