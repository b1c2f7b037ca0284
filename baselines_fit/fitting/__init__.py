"""What every model shares: its state, the fit, rollback, records and saving."""
