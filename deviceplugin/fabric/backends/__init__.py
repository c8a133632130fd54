"""Adapters for fabrics: Redfish composition, or an operator's own command."""
