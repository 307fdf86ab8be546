# The C4 experiments of "Scalable Element-wise Finite-Time Optimization for Deep Neural Networks".

# Table 7.
lr:
  llama-60m: {sgd: 0.2, sgdm: 0.1, signsgd: 0.001, signum: 0.0001, eft: 0.002, eftom: 0.002, peftom: 0.1, fxts: 0.1,
              adamw: 0.001, adabelief: 0.001, lion: 0.0001}
  llama-350m: {signsgd: 0.0005, signum: 0.0001, eft: 0.002, eftom: 0.001, fxts: 0.1,
               adamw: 0.0005, adabelief: 0.0005, lion: 0.00005}

# Tables 3 and 11: the loss at each of these steps.
steps: [5000, 10000, 20000, 30000]
losses:
  llama-60m:
    sgd: {train: [5.875, 5.938, 5.469, 5.219], validation: [6.125, 5.708, 5.354, 5.278]}
    signsgd: {train: [5.625, 5.875, 5.406, 5.904], validation: [5.903, 5.615, 5.292, 5.188]}
    eft: {train: [5.000, 4.875, 4.500, 4.125], validation: [5.177, 4.618, 4.208, 4.090]}
    fxts: {train: [5.531, 5.594, 5.188, 4.844], validation: [5.729, 5.319, 4.983, 4.858]}
    eftom: {train: [4.688, 4.688, 4.344, 3.953], validation: [4.806, 4.451, 4.003, 3.929]}
    signum: {train: [4.969, 5.156, 4.875, 4.563], validation: [5.153, 4.910, 4.660, 4.618]}
    lion: {train: [4.875, 5.031, 4.719, 4.438], validation: [5.003, 4.764, 4.479, 4.431]}
    adamw: {train: [4.531, 4.500, 4.406, 4.031], validation: [4.604, 4.2708, 4.066, 4.045]}
    adabelief: {train: [4.656, 4.656, 4.500, 4.156], validation: [4.764, 4.410, 4.186, 4.160]}
    sgdm: {train: [5.469, 5.594, 5.188, 4.844], validation: [5.705, 5.389, 5.076, 4.951]}
    peftom: {train: [5.563, 5.781, 5.125, 4.625], validation: [5.809, 5.524, 4.934, 4.594]}
  llama-350m:
    signsgd: {train: [5.4375, 5.593, 5.125, 4.750], validation: [5.701, 5.326, 4.927, 4.785]}
    eft: {train: [4.875, 4.625, 4.250, 3.781], validation: [5.053, 4.406, 3.903, 3.773]}
    fxts: {train: [5.563, 5.844, 5.594, 5.438], validation: [5.747, 5.625, 5.573, 6.545]}
    eftom: {train: [4.500, 4.469, 4.125, 3.734], validation: [4.600, 4.236, 3.781, 3.698]}
    signum: {train: [4.656, 4.75, 4.406, 4.063], validation: [4.823, 4.486, 4.122, 4.049]}
    lion: {train: [4.875, 5.063, 4.719, 4.406], validation: [5.052, 4.813, 4.50, 4.448]}
    adamw: {train: [4.563, 4.406, 4.219, 3.844], validation: [4.678, 4.179, 3.882, 3.845]}
    adabelief: {train: [4.688, 4.5, 4.250, 3.891], validation: [4.802, 4.295, 3.938, 3.898]}

# Table 9: the validation loss of eftom on llama-60m, by p2 and step. The table's caption says perplexity and lr 0.01,
# but these are losses, and its best one is table 3's, which table 7 gets with lr 0.002.
eftom_by_p2:
  0.1: {10000: 5.53, 30000: 4.96}
  0.3: {10000: 4.61, 30000: 4.24}
  0.4: {10000: 5.57, 30000: 5.44}
  0.5: {10000: 6.69, 30000: 6.63}
  0.6: {10000: 7.51, 30000: 7.50}
