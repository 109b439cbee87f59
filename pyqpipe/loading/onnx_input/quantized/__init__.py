"""Brings a model that is already quantized to float ops between roundings that the dialect has."""
