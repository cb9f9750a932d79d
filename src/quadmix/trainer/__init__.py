"""`--trainer`: proxies that the user's own command trains."""
