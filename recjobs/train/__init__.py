"""Stage 3: train one model on one or several workers."""
