"""The per-library lock, its fork policy and the library proxy."""
