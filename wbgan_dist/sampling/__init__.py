"""Write a trained generator's images and exports."""
