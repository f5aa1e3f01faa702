"""The CuteDSL back end."""
