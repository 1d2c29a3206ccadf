"""Scoring and sampling."""
