weight_decay: {low: 0, high: 0.1}
