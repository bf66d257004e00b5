"""Runs contenders in processes of their own, times them, checks their answers and reports."""
