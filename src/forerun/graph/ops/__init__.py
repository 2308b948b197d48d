"""Defines the ops that models are made of, each with its reference, lowering and sharding rule."""
