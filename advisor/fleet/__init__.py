"""Ranks many jobs by the GPU time that they lose to input."""
