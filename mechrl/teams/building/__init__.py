"""Making a Team, of plain modules or of another library's."""
