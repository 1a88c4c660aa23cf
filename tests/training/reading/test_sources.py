"""Delta tables, queries on files, and real S3, PostgreSQL and MySQL servers."""

import gzip
import os
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import quote

import deltalake
import polars as pl
import psycopg
import pymysql
import pytest
import s3fs

from rankline_contract.errors import DataError
from rankline_server.common.ports import free_port
from rankline_training.reading import Columns, read_attributes, read_events
from rankline_training.reading.formats import dumping
from rankline_training.reading.logs.remembered import Earlier

T = 1_709_280_000
ROWS = [("u1", "007", T), ("u1", "B", T + 60), ("u2", "B", T + 120)]
FRAME = pl.DataFrame(ROWS, ["user_id", "item_id", "time"], orient="row")
PASSWORD = "hunter@2/x#y?z:w"


def rows(source, **options):
    return sorted(read_events(source, Columns(**options)).frame.rows())


def refusal(source, **options):
    with pytest.raises(DataError) as caught:
        rows(source, **options)
    return str(caught.value)


def with_a_deleted_user(address):
    gone = FRAME.with_columns(user_id=pl.lit("gone"))
    deltalake.write_deltalake(address, pl.concat([FRAME, gone]), partition_by="item_id")
    deltalake.DeltaTable(address).delete("user_id = 'gone'")


def test_a_delta_table_is_read_as_it_is_now(tmp_path):
    with_a_deleted_user(table := tmp_path / "lake" / "events")
    assert rows(table) == ROWS
    assert rows(table, query="SELECT * FROM data WHERE user_id <> 'u1'") == ROWS[2:]
    zipped = shutil.make_archive(tmp_path / "copy", "zip", table)
    for other in (f"{table}/*/*.parquet", table / "item_id=B", table.parent, zipped):
        assert "Delta table" in refusal(other)


@pytest.mark.parametrize("mark", ["metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_other_table_formats_are_not_read_file_by_file(save, tmp_path, mark):
    save("{}", mark)
    FRAME.write_parquet(tmp_path / "part.parquet")
    assert "Export it as Parquet" in refusal(tmp_path)


JOIN = """SELECT customer AS user_id, sku, placed AS time
    FROM orders JOIN lines USING (order_id) WHERE qty > 0 AND sku NOT LIKE '%:%'"""


def test_a_query_joins_files_by_the_usual_rules(save, tmp_path):
    orders = "".join(f"{n};{user};{time}\n" for n, (user, _, time) in enumerate(ROWS))
    path = save(f"Orders of March\n\norder_id;customer;placed\n{orders}Total;;3\n", "orders.csv")
    save(gzip.compress(b"order_id,sku,qty\n0,007,1\n1,B,2\n2,B,10\n2,C,-1\n"), "lines.csv.gz")
    assert rows(path, query=JOIN) == rows(tmp_path, query=JOIN) == ROWS
    assert rows(FRAME, query="SELECT * FROM data LIMIT 1") == ROWS[:1]
    assert "'data', 'lines', 'orders'" in refusal(path, query="SELECT * FROM sales")
    assert "ORDER BY" in refusal(path, query=JOIN.replace(", placed AS time", ""))
    assert "is empty" in refusal(path, query=JOIN + " AND qty > 99")


def test_a_query_is_remembered_for_logs_and_not_for_dumps(tmp_path):
    first = read_events(FRAME, Columns(query="SELECT * FROM data WHERE item_id = 'B'"))
    earlier = Earlier(first.reading)
    assert read_events(FRAME, earlier=earlier).frame.height == 2
    events = [(user, None, item, time, 0, None, time) for user, item, time in ROWS]
    dumping.dump([events], {}, {}, tmp_path / "dump.csv", tmp_path / "scratch")
    assert read_events(tmp_path / "dump.csv", earlier=earlier).frame.height == 3


@contextmanager
def running(command, folder):
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
        try:
            yield
        finally:
            process.kill()
            process.wait()


def first_success(eventually, attempt):
    found = []

    def succeeds():
        try:
            found.append(attempt())
        except Exception:
            return False
        return True

    eventually(succeeds)
    return found[0]


@pytest.fixture
def bucket(s3):
    return s3fs.S3FileSystem(skip_instance_cache=True)


def test_s3(bucket, tmp_path):
    FRAME[2:].drop("item_id").write_parquet(tmp_path / "part")
    bucket.put_file(tmp_path / "part", "shop/log/item_id=B/part-1.parquet")
    bucket.pipe("shop/log/_SUCCESS", b"x")
    assert rows("s3://shop/log") == ROWS[2:]
    bucket.pipe("shop/log/item_id=007/part-1.csv.gz", gzip.compress(b"user_id,time\nu1,%d\n" % T))
    assert rows("s3://shop/log/") == rows("s3://shop/log/*/part-*") == [ROWS[0], ROWS[2]]
    bucket.pipe("shop/events.csv", FRAME.write_csv().encode())
    bucket.pipe("shop/items.csv", b"item_id,title\nB,Mug\n")
    assert read_attributes("s3://shop/items.csv", "item").ids == ["B"]
    query = "SELECT * FROM data JOIN items USING (item_id)"
    assert rows("s3://shop/events.csv", query=query) == ROWS[1:]
    assert "does not exist" in refusal("s3://shop/nothing.csv")


def test_a_delta_table_and_a_dump_on_s3(bucket, tmp_path):
    with_a_deleted_user(tmp_path / "table")
    bucket.put(str(tmp_path / "table"), "shop/table", recursive=True)
    assert rows("s3://shop/table") == ROWS
    events = [(user, None, item, time, 0, None, time) for user, item, time in ROWS]
    dumping.dump([events], {}, {7: T}, tmp_path / "out/dump.parquet", tmp_path / "out/scratch")
    bucket.put(str(tmp_path / "out"), "shop/dumps", recursive=True)
    log = read_events("s3://shop/dumps/dump.parquet")
    assert (log.is_dump, log.erased) == (True, {7: T})


def test_wrong_keys_for_s3(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter3")
    s3fs.S3FileSystem.clear_instance_cache()
    for address in ("s3://shop/ready", "s3://reader:hunter2@shop/ready"):
        message = refusal(address)
        assert "hunter" not in message and "s3://shop/ready" in message
        assert "does not exist" not in message
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def postgres(program, eventually, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("postgres"), free_port()
    # It refuses to run as root.
    other = ["unshare", "--map-user=1000", "--map-group=1000"] * (os.getuid() == 0)
    (folder / "password").write_text(PASSWORD)
    initdb = [program("initdb"), "-U", "shop", "-A", "scram-sha-256", "--pwfile=password", "-N"]
    subprocess.run([*other, *initdb, "-E", "UTF8", "data"], cwd=folder, check=True)
    options = ["-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-c", "timezone=Asia/Tokyo"]
    with running([*other, program("postgres"), *options], folder):
        login = {"host": "127.0.0.1", "port": port, "user": "shop", "password": PASSWORD}
        with first_success(eventually, lambda: psycopg.connect(dbname="postgres", **login)) as db:
            db.execute("SET timezone = 'UTC'")
            fill(db.cursor(), "timestamptz")
            db.commit()
            yield f"postgresql://shop:{{}}@127.0.0.1:{port}/postgres", db


@pytest.fixture(scope="module")
def mysql(program, eventually, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mysql"), free_port()
    command = [program("mysqld"), "--no-defaults", f"--datadir={folder / 'data'}"]
    command += ["--user=root"] * (os.getuid() == 0) + ["--innodb-flush-method=nosync"]
    subprocess.run([*command, "--initialize-insecure"], check=True)
    command += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket", "--mysqlx=OFF"]
    with running([*command, "--default-time-zone=+09:00"], folder):
        login = {"host": "127.0.0.1", "port": port, "user": "root", "autocommit": True}
        with first_success(eventually, lambda: pymysql.connect(**login)) as db:
            cursor = db.cursor()
            cursor.execute("CREATE USER shop IDENTIFIED BY %s", PASSWORD)
            for sql in ("CREATE DATABASE shop", "GRANT ALL ON shop.* TO shop", "USE shop"):
                cursor.execute(sql)
            cursor.execute("SET time_zone = '+00:00'")
            fill(cursor, "timestamp")
            yield f"mysql://shop:{{}}@127.0.0.1:{port}/shop", db


def fill(cursor, moment):
    cursor.execute(f"CREATE TABLE orders (order_id bigint, customer text, placed {moment})")
    cursor.execute("CREATE TABLE sales (order_id bigint, sku text, qty numeric(6, 2), more json)")
    for n, (user, item, _) in enumerate([*ROWS, (None, "C", 0)]):
        cursor.execute("INSERT INTO orders VALUES (%s, %s, %s)", (n, user, f"2024-03-01 08:0{n}"))
        cursor.execute("INSERT INTO sales VALUES (%s, %s, 1.5, %s)", (n, item, '{"brand": "A"}'))


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_database(request, kind):
    address, query = request.getfixturevalue(kind)[0], JOIN.replace("lines", "sales")
    url = address.format(PASSWORD)
    assert rows(url, query=query) == rows(address.format(quote(PASSWORD, "")), query=query) == ROWS
    items = read_attributes(f"{url}?table=sales", "item")
    assert (items.ids, items.numeric["qty"].tolist()) == (["007", "B", "C"], [1.5] * 3)
    assert "'orders', 'sales'" in refusal(url)
    for change in ("DELETE FROM sales", "DROP TABLE sales", "SELECT 1; COMMIT; DELETE FROM sales"):
        assert "cannot be read" in refusal(url, query=change)
    assert rows(url, query=query) == ROWS
    assert "nothing" in refusal(url, query="SELECT nothing FROM sales")
    assert "nothing" in refusal(f"{url}?table=nothing")
    for wrong in (address.format(PASSWORD + "!"), url.replace("://", ":/"), "x" + url, url[:-9]):
        message = refusal(wrong, query=query)
        assert "hunter" not in message and "z:w" not in message


def test_a_password_reaches_no_run_and_no_output(postgres, ring_log, command, tmp_path):
    address, db = postgres
    db.execute("CREATE TABLE log (user_id text, item_id text, time bigint)")
    events = ring_log().rows()
    db.cursor().executemany("INSERT INTO log VALUES (%s, %s, %s)", events)
    db.execute("CREATE VIEW products AS SELECT DISTINCT item_id, 'Mug' AS title FROM log")
    db.commit()
    url, run = address.format(PASSWORD), tmp_path / "run"
    items = "--items", f"{url}?table=products"
    said = command(
        "train", url, "--query", "SELECT * FROM log", *items, "--recipe", "popular", "--out", run
    )
    said = said, command("export", run, *items, "--repository", tmp_path / "repository")
    assert [each.returncode for each in said] == [0, 0]
    said = [(each.stdout, each.stderr) for each in said]
    assert f"Read {len(events):,} events" in str(said) and "hunter" not in str(said)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter" in path.read_bytes()] == []
