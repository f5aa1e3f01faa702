"""What `stepwell explain` finds out about a compilation (`facts`), and how it shows that (`terminal`, `page`)."""
