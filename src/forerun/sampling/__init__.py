"""Turns logits into a token and its logprobs."""
