"""Groups tensor ops into dispatches, each of which becomes one kernel."""
