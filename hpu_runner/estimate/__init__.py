"""What a model would need and do on a Gaudi 2, calculated on a dry simulated card."""
