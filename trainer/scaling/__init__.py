"""The scaling curve: measured points, their lost efficiency, projections and advice. Pure functions of records."""
