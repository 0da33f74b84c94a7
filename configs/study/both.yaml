# Study: the bound and the generator's term
extends: _study.yaml
