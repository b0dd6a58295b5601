"""File formats shared with other tools (Hugging Face, PEFT, GGUF), and safe file I/O."""
