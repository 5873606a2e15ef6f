"""A Hugging Face model's folder: its files, tokenizer and chat template."""
