"""The layouts that AMD's matrix instructions demand."""
