"""Long measurements of how well the method works. They run only when named."""
