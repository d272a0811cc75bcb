"""The tokenizer and structured output. They need no scheduler, so any engine can use them."""
