"""Agents from other libraries. Each file imports its library when it is first used."""
