"""Models in Hugging Face's file format."""
