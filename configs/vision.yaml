# The image recipes and test accuracies (%) of "Scalable element-wise finite-time optimization for deep neural
# networks". Where a value is a list, it has one entry for each of `models`, in that order.
#
# rules:     tables 4, 5 and 6, with the accuracy of table 2. What is left out is the rule's default.
# ablations: PEFToM's accuracy by learning rate and then p2, from tables 8 and 10.

cifar10:
  hub: uoft-cs/cifar10
  side: 32
  models: [vgg11, resnet34, densenet121]
  epochs: 200
  batch_size: 128
  schedule: step
  rules:
    sgd: {lr: 0.01, accuracy: [86.97, 92.69, 91.77]}
    sgdm: {lr: 0.01, accuracy: [90.35, 94.68, 94.8]}
    signsgd: {lr: 1.0e-4, accuracy: [48.13, 92.86, 92.9]}
    signum: {lr: 1.0e-4, accuracy: [88.04, 94.19, 94.64]}
    lion: {lr: [1.0e-5, 5.0e-5, 5.0e-5], accuracy: [87.02, 94.25, 94.44]}
    eft: {lr: 0.01, p2: [0.8, 0.6, 0.6], c2: 0.0, accuracy: [88.78, 94.0, 94.33]}
    eftom: {lr: 0.01, p2: [0.8, 0.6, 0.6], c2: 0.0, accuracy: [89.01, 94.33, 94.64]}
    peftom: {lr: 0.01, p2: 0.9, c2: 0.0, accuracy: [91.02, 95.17, 95.62]}
    fxts: {lr: 0.01, accuracy: [87.91, 93.44, 94.58]}
    adamw: {lr: 0.001, accuracy: [87.97, 93.88, 94.07]}
    adabelief: {lr: 0.001, accuracy: [87.86, 94.26, 94.06]}
  ablations:
    vgg11:
      0.01: {0.4: 10.0, 0.5: 85.46, 0.6: 88.95, 0.7: 91.38, 0.8: 91.39, 0.9: 91.02}
    resnet34:
      0.01: {0.4: 88.14, 0.5: 91.46, 0.6: 93.32, 0.7: 94.14, 0.8: 95.04, 0.9: 95.17}
    densenet121:
      0.01: {0.4: 88.79, 0.5: 91.15, 0.6: 92.71, 0.7: 94.33, 0.8: 95.45, 0.9: 95.62}

cifar100:
  hub: uoft-cs/cifar100
  side: 32
  models: [vgg11, resnet34, densenet121]
  epochs: 200
  batch_size: 128
  schedule: step
  rules:
    sgd: {lr: 0.1, accuracy: [62.86, 75.95, 77.92]}
    sgdm: {lr: 0.01, accuracy: [64.62, 75.82, 78.1]}
    signsgd: {lr: [5.0e-5, 5.0e-5, 1.0e-4], accuracy: [29.59, 67.38, 68.88]}
    signum: {lr: [5.0e-5, 5.0e-5, 1.0e-4], accuracy: [58.53, 73.51, 75.43]}
    lion: {lr: [1.0e-5, 5.0e-5, 5.0e-5], accuracy: [57.21, 72.99, 75.23]}
    eft: {lr: 0.1, p2: [0.9, 0.9, 0.8], c2: 0.0, accuracy: [64.0, 75.74, 77.72]}
    eftom: {lr: 0.1, p2: [0.9, 0.9, 0.8], c2: 0.0, accuracy: [65.39, 75.78, 77.31]}
    # Table 2's 77.34 for ResNet-34 is what table 8 gives for p2 = 0.9; for table 5's 0.8, it gives 77.10.
    peftom: {lr: 0.01, p2: 0.8, c2: 0.0, accuracy: [68.05, 77.34, 79.6]}
    fxts: {lr: 0.05, accuracy: [63.67, 73.58, 74.65]}
    adamw: {lr: 0.001, accuracy: [58.66, 71.98, 75.16]}
    adabelief: {lr: 0.001, accuracy: [58.37, 72.08, 74.01]}
  ablations:
    vgg11:
      0.01: {0.4: 1.0, 0.5: 1.0, 0.6: 63.89, 0.7: 68.28, 0.8: 68.05, 0.9: 66.34}
    resnet34:
      0.001: {0.4: 75.98, 0.5: 76.41, 0.6: 76.52, 0.7: 75.42, 0.8: 74.01, 0.9: 72.83}
      0.01: {0.4: 62.30, 0.5: 68.40, 0.6: 73.97, 0.7: 77.54, 0.8: 77.10, 0.9: 77.34}
      0.1: {0.4: 31.66, 0.5: 40.91, 0.6: 43.35, 0.7: 57.70, 0.8: 69.71, 0.9: 69.24}
    densenet121:
      0.01: {0.4: 63.30, 0.5: 70.91, 0.6: 74.98, 0.7: 78.04, 0.8: 79.60, 0.9: 78.49}

tiny-imagenet:
  hub: zh-plus/tiny-imagenet
  side: 64
  models: [vit]
  epochs: 90
  batch_size: 256  # as in the text; table 6 says 16, the batch of the language models
  schedule: cosine
  rules:
    sgd: {lr: 1.0, accuracy: 28.29}
    sgdm: {lr: 0.1, accuracy: 30.86}
    signsgd: {lr: 5.0e-4, accuracy: 41.88}
    signum: {lr: 5.0e-4, accuracy: 45.79}
    lion: {lr: 1.0e-4, accuracy: 46.76}
    eft: {lr: 0.001, p2: 0.3, c2: 0.0, accuracy: 42.32}
    eftom: {lr: 0.002, p1: 0.6, p2: 0.2, accuracy: 45.51}
    peftom: {lr: 0.005, p2: 0.4, c2: 0.0, accuracy: 31.69}
    fxts: {lr: 0.1, accuracy: 26.18}
    adamw: {lr: 0.001, accuracy: 45.7}
    adabelief: {lr: 0.001, accuracy: 46.41}
  ablations: {}
