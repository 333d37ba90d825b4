"""The web application in which QA staff review answers."""
