"""Multiplying by frozen weights in 8-bit integers, which most devices do two to four times as fast as in 16 bits."""
