"""What needs a tokenizer and no scheduler, and so serves any engine: text, and its grammars."""
