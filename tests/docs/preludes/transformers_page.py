from transformers import ConvNextConfig, ConvNextForImageClassification

__all__ = ["model"]

config = ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1], num_labels=3)
model = ConvNextForImageClassification(config)


def check(page):
    assert page["trainer"].state.global_step == 66 // 16
    assert page["metrics"]["eval_loss"] > 0
