"""Write passes and gradient traffic as instructions."""
