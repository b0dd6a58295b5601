"""The files that other tools read and write: Hugging Face models, PEFT adapters and GGUF."""
