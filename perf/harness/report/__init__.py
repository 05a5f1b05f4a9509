"""Turns saved results into verdicts, tables and plots. Measures nothing."""
