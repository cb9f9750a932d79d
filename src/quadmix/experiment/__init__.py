"""One run from start to end: its plan, its folder, and the proxies that it trains."""
