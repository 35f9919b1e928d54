"""Builds MiniLM features of Banking77 (Casanueva et al., 2020; CC BY 4.0), split by intent."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import pooch

from metafun_jax.cli.main import plain_errors
from metafun_jax.config.embedding import EmbedConfig
from metafun_jax.data.embedding.embed import embed

URL = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/"
# A random split of ours. The other 45 intents are for training.
HELD_OUT = {
    "val": """card_arrival card_not_working change_pin declined_card_payment exchange_charge
        fiat_currency_support getting_spare_card pending_transfer request_refund
        top_up_by_card_charge transfer_timing why_verify_identity""",
    "test": """balance_not_updated_after_cheque_or_cash_deposit cancel_transfer card_linking
        country_support direct_debit_payment_not_recognised edit_personal_details exchange_rate
        get_disposable_virtual_card getting_virtual_card pending_card_payment pending_top_up
        supported_cards_and_currencies top_up_by_bank_transfer_charge top_up_by_cash_or_cheque
        top_up_failed transaction_charged_twice unable_to_verify_identity verify_my_identity
        verify_source_of_funds wrong_amount_of_cash_received""",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="New .npz file to write.")
    parser.add_argument("--source", type=Path, help="A folder with train.csv and test.csv.")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    paths = [
        options.source / name if options.source else pooch.retrieve(URL + name, None)
        for name in ("train.csv", "test.csv")
    ]
    frame = pd.concat(pd.read_csv(path, keep_default_na=False) for path in paths)
    split_of = {name: split for split, names in HELD_OUT.items() for name in names.split()}
    frame["split"] = [split_of.get(name, "train") for name in frame["category"]]
    with tempfile.TemporaryDirectory() as folder:
        frame.to_parquet(table := f"{folder}/banking77.parquet", index=False)
        columns = {"text_column": "text", "label_column": "category", "split_column": "split"}
        embed(EmbedConfig(table, options.encoder, options.output, **columns))


if __name__ == "__main__":
    with plain_errors():
        main()
