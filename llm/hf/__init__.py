"""Import from and export to Hugging Face transformers. `families/` has one file for each supported model class."""
