"""Chat templates: rendering them safely, editing them, and finding answers in their output."""
