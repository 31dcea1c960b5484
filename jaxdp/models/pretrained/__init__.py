"""Language models in Hugging Face's file format."""
