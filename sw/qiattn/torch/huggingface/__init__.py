"""The glue to Hugging Face transformers."""
