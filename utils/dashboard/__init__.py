"""The Streamlit dashboard. Only `launch` may be imported without Streamlit."""
