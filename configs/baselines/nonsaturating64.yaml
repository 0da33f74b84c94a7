# wbgan64 with the non-saturating loss in place of the bound
extends: wbgan64
loss: {adversarial: nonsaturating, bound: none}
