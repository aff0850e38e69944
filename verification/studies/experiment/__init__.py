"""The tutorial's experiment: LeNet on Fashion-MNIST."""
