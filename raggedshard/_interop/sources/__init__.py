"""Items from Hugging Face, Arrow and Grain."""
