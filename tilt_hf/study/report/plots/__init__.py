"""The kinds of figure that a report draws: dots with intervals, curves, a heat map and gains."""
