"""Code that a torch function mode cannot see into."""
