"""The start-up check: proving that an engine's settings decode correctly before they are used."""
