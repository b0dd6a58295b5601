"""The files that other tools read and write: safetensors, Hugging Face models, PEFT adapters."""
