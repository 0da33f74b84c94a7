# The paper's DCGAN at 64 px with gp
extends: _dcgan.yaml
loss: {penalty: gp}
