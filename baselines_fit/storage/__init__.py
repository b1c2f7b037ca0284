"""Files, state dicts, and the migrations that keep old ones readable."""
