"""Fitting to a deployment: label files, accuracy, rating scales and devices. Never imports torch."""
