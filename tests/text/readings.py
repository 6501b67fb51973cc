"""Written text and how it should be said, model-labelled."""


def _pairs(table):
    return [tuple(line.replace("\\n", "\n").split(" → ")) for line in table.strip().splitlines()]


ENGLISH = _pairs("""
It is 7:45. → It is seven forty five.
It is 7:05. → It is seven oh five.
It is 12:00. → It is twelve o'clock.
We land at 11 p.m. Then we sleep. → We land at eleven PM. Then we sleep.
Open 9am-5pm. → Open nine AM to five PM.
He ran it in 2:03:59. → He ran it in two hours three minutes fifty nine seconds.
Your code is 417. → Your code is four one seven.
Your verification code is **480726**. → Your verification code is four eight zero seven two six.
Your order number is 5821. → Your order number is five eight two one.
739201 is your code. → seven three nine two zero one is your code.
Order 48213 has shipped. → Order four eight two one three has shipped.
There are 2 000 000 stars. → There are two million stars.
So $y = 1$ holds. → So y equals one holds.
In 2020 Professor Dr. Li left. → In twenty twenty Professor Doctor Li left.
Card ending in 4242. → Card ending in four two four two.
The card costs 150. → The card costs one hundred and fifty.
Call 911 now. → Call nine one one now.
Call me in 100 days. → Call me in one hundred days.
Dial 555-0163. → Dial five five five, zero one six three.
Try +44 20 7946 0958. → Try plus four four, two zero, seven nine four six, zero nine five eight.
Track 1Z999AA1. → Track one Z nine nine nine AA one.
It is $1,234.05. → It is one thousand two hundred and thirty four dollars and five cents.
Pay $0.99, or £1.01. → Pay ninety nine cents, or one pound and one penny.
Plans cost $5-$10/month. → Plans cost five to ten dollars per month.
They raised $3.5B from 10k users. → They raised three point five billion dollars from ten thousand users.
A $5 bill and 20€ were left. → A five dollar bill and twenty euros were left.
Your balance is -$20.50. → Your balance is minus twenty dollars and fifty cents.
The price is 1999. → The price is one thousand nine hundred and ninety nine.
We sold 1500 units in 2019. → We sold one thousand five hundred units in twenty nineteen.
The war (1939-1945) ended. → The war (nineteen thirty nine to nineteen forty five) ended.
The 1980s and '90s are back. → The nineteen eighties and nineties are back.
She is in her 40s and waited 30s. → She is in her forties and waited thirty seconds.
It was due 12/25/2023. → It was due December twenty fifth, twenty twenty three.
It was due 2024-01-05. → It was due January fifth, twenty twenty four.
We met on 5 June 1905 and Sept. 21st. → We met on the fifth of June nineteen oh five and September twenty first.
The 100th and the 101st won. → The one hundredth and the one hundred and first won.
Mix 1 1/2 cups, ½ tsp and 2/3 of it. → Mix one and a half cups, one half teaspoon and two thirds of it.
I rate it 9/10; it is open 24/7. → I rate it nine out of ten; it is open twenty four seven.
It fell to -5°C from 41 °F. → It fell to minus five degrees Celsius from forty one degrees Fahrenheit.
A 5 km run takes 1 h. → A five kilometer run takes one hour.
We need 3 m of rope. → We need three meters of rope.
It has 16GB and runs at 3.5 GHz. → It has sixteen gigabytes and runs at three point five gigahertz.
He is 6'2" tall. → He is six foot two tall.
Growth was 5-10%. → Growth was five to ten percent.
Go from v1.2 to Python 3.11. → Go from version one point two to Python three point eleven.
Ping 10.0.0.1 now. → Ping one zero dot zero dot zero dot one now.
She lives at 221B Baker St. in London. → She lives at two twenty one B Baker Street in London.
St. Louis, MO 63101 → Saint Louis, MO six three one zero one
Dr. Li lives on Elm Dr. He likes it. → Doctor Li lives on Elm Drive. He likes it.
Go to room 305. → Go to room three oh five.
COVID-19 and GPT-4 made news. → COVID nineteen and GPT four made news.
A 16:9 screen is 2x wider. → A sixteen to nine screen is two times wider.
So 10 - 3 = 7 and 6 * 7 = 42. → So ten minus three equals seven and six times seven equals forty two.
Henry VIII is in Chapter IV, Fig. 3. → Henry the eighth is in Chapter four, figure three.
Bring fruit, e.g. pears, figs, etc. → Bring fruit, for example pears, figs, et cetera.
Mail jo.doe42@example.com! → Mail jo dot doe four two at example dot com!
Open main.py or www.example.org/a_b. → Open main dot py or www dot example dot org slash a underscore b.
So 2x-3=7 and 60*.5=30. → So two x minus three equals seven and sixty times point five equals thirty.
So 100-20-30=50. → So one hundred minus twenty minus thirty equals fifty.
He has $20 - $5 = $15. → He has twenty dollars minus five dollars equals fifteen dollars.
Profit = revenue - cost. → Profit equals revenue minus cost.
Then 48/2 = 24. → Then forty eight divided by two equals twenty four.
Take 2**10 or 10⁶. → Take two to the power of ten or ten to the power of six.
Let y = -2x. → Let y equals minus two x.
The share aged 18-24 is 45%. → The share aged eighteen to twenty four is forty five percent.
We won 3-1 in Room 2-14. → We won three to one in Room two, fourteen.
It is a 50-50 split. → It is a fifty, fifty split.
Option 2 - $30, or 15 - 7. → Option two, thirty dollars, or fifteen dash seven.
Dial 1-888-FLOWERS--12 left. → Dial one, eight eight eight-FLOWERS--twelve left.
Point 4 - 30 cats, 14 - 5 - 2. → Point four dash thirty cats, fourteen minus five minus two.
A 5m wall, 100s of 1s and 0s. → A five m wall, hundreds of ones and zeros.
Dial *, then press the # key. → Dial star, then press the hash key.
In 2020 5 people keyed 4 0 9. → In twenty twenty, five people keyed four zero nine.
Leonardo da Vinci painted 15 works. → Leonardo da Vinci painted fifteen works.
C'est la vie, said the 3 men. → C'est la vie, said the three men.
I put 3 in the box, 2 a day. → I put three in the box, two a day.
""")

CHINESE = _pairs("""
我有2个苹果，住在2楼，2月2日是第2天。 → 我有两个苹果，住在二楼，二月二日是第二天。
共2000人，22人，20000元，100010件。 → 共两千人，二十二人，两万元，十万零一十件。
他1998年出生，是90后，活了25年。 → 他一九九八年出生，是九零后，活了二十五年。
等了1000年，到了2000年。 → 等了一千年，到了二零零零年。
2020-2023年增至2.5亿元。 → 二零二零到二零二三年增至二点五亿元。
会议在2024/3/5的14:05开始。 → 会议在二零二四年三月五日的十四点零五分开始。
营业时间是9:00-11:30。 → 营业时间是九点到十一点三十分。
请拨打110或120。 → 请拨打幺幺零或幺二零。
共有110人，花了10086元。 → 共有一百一十人，花了一万零八十六元。
我的手机号是13812345678。 → 我的手机号是幺三八幺二三四五六七八。
他住在88号3栋502室。 → 他住在八十八号三栋五零二室。
价格是$19.99，约合¥1,280。 → 价格是十九点九九美元，约合一千二百八十元。
739201是您的验证码。 → 七三九二零幺是您的验证码。
取件码为8-2-3015。 → 取件码为八，二，三零幺五。
定价45.00元。 → 定价四十五元。
找你12.05元。 → 找你十二点零五元。
涨了3%-5%，100%正确。 → 涨了百分之三到百分之五，百分之百正确。
比分是21:19，上半场2-1领先。 → 比分是二十一比十九，上半场二比一领先。
气温-5~3℃，风速5m/s，面积120㎡。 → 气温零下五到三摄氏度，风速五米每秒，面积一百二十平方米。
3/4的人说1+1=2，10-3=7。 → 四分之三的人说一加一等于二，十减三等于七。
电池5000mAh，重2kg。 → 电池五千毫安时，重两千克。
房价3万元/平方米。 → 房价三万元每平方米。
G1234次列车，A4纸，985高校。 → G幺二三四次列车，A四纸，九八五高校。
邮箱是abc@example.com。 → 邮箱是abc at example点com。
长*宽=面积，2^(n-1)，10/2=5。 → 长乘宽等于面积，二的n减一次方，十除以二等于五。
李白（701-762）与2024高考。 → 李白（七零一到七六二）与二零二四高考。
9/10开会，1/3的人，用时1:30。 → 九月十日开会，三分之一的人，用时一分三十秒。
尾号是138****5678。 → 尾号是幺三八，五六七八。
我買了2個蘋果。 → 我買了两個蘋果。
""")

JAPANESE = _pairs("""
2024年3月5日の10:30に会いましょう。 → 二千二十四年三月五日の十時三十分に会いましょう。
価格は¥1,980で、3〜5日かかります。 → 価格は千九百八十円で、三から五日かかります。
電話番号は03-1234-5678です。 → 電話番号はゼロ三の一二三四の五六七八です。
認証コードは4821です。 → 認証コードは四八二一です。
気温は-3℃、速度は60km/hです。 → 気温はマイナス三度、速度は時速六十キロメートルです。
予算は300000000円と1000万円です。 → 予算は三億円と一千万円です。
第2章の3/4を読みました。 → 第二章の四分の三を読みました。
試合は3-1で勝ちました。 → 試合は三対一で勝ちました。
〒100-0001 千代田区1-2-3 → 郵便番号一ゼロゼロのゼロゼロゼロ一千代田区一の二の三
東京駅徒歩150分 → 東京駅徒歩百五十分
ｶﾞｲﾄﾞは２人です。 → ガイドは二人です。
""")

MIXED = _pairs("""
I have 3 cats. 我有3只猫。猫が3匹います。 → I have three cats.我有三只猫。猫が三匹います。
他说：“I have 3 apples.”然后走了。 → 他说：“I have three apples.”然后走了。
The Lord of the Rings 一共有3部。 → The Lord of the Rings 一共有三部。
Beijing (北京) has 21 million people. → Beijing (北京) has twenty one million people.
Los Angeles has 4 million people. → Los Angeles has four million people.
José scored 3 goals. → José scored three goals.
2 tbsp soy sauce → two tablespoons soy sauce
Ich habe 3 Kinder. I have 2. → Ich habe 3 Kinder. I have two.
""")

MARKUP = _pairs("""
# Title\\n\\n1. First\\n2. Second *item* → Title one, First two, Second item
> Some __quoted__ ~~text~~\\n\\n---\\n\\nEnd. → Some quoted text End.
| Fruit | Count |\\n|---|---|\\n| Pears | 2 | → Fruit, Count Pears, two
Run it:\\n```python\\nprint(my_value)\\n```\\nDone ✅ → Run it: print(my value) Done
Salt &amp; <b>pepper</b><br>and ![a cat](x.png). → Salt and pepper and a cat.
- [x] Done 👨‍👩‍👧, good 🇺🇸\\n- **Note:** 1️⃣ is first :) → Done, good Note: one is first
See [the 2 notes](https://example.com/a_(b) "Title")[^1]. → See the two notes.
**总结**：共有**2**个问题。 → 总结：共有两个问题。
1. 先洗2个梨 → 一，先洗两个梨
Ｈｅｌｌｏ，ｗｏｒｌｄ ３ → Hello, world three
<laughter>Just 2 more.</laughter> Yes. → <laughter>Just two more.</laughter> Yes.
**注意：**这是*重点*内容。 → 注意：这是重点内容。
**One. Two.** Use `a_b`, **kwargs and A* too. → One. Two. Use a b, kwargs and A star too.
$$\\text{Sum} = 3 \\times \\frac{1}{2}$$ for \\(n-k\\) → Sum equals three times one half for n minus k
# One #\\n<!-- A. -->See [the docs][d].\\n\\n[d]: https://example.com "T"\\n[Al]: Hi → One See the docs. Al: Hi
WEBVTT\\n\\nNOTE a\\n\\nb\\n00:01.000 --> 00:02.000 align:start\\n<v Bo>Hi <i>you</i>. → Hi you.
<title>T</title><style>p{}</style><p>10<sup>4</sup></p><script>a<b</script> → ten to the power of four
<answer>42.</answer> <|zh|>42。<|ko|>42<|im_end|> → forty two.四十二。42
<sub alias="the web">WWW</sub><break time="1s"/>now → the web now
Some agree [1, 2] on a[1]; the list [3, 4] holds.[5] → Some agree on a one; the list three, four holds.
还剩<strong>2</strong>个。 → 还剩<strong>两</strong>个。
""")

READINGS = ENGLISH + CHINESE + JAPANESE + MIXED + MARKUP

UNCHANGED = """
May I sit? March on. Wed or not, Sat is fine, sun or no sun.
Well-known and/or so-called "facts" (maybe) aren't -- really -- true...
I am in the US, at the UN, and it is OK. Mix it, Miss Li.
'Twas late. 'Hello,' she said. "Go!" He went.
J. K. Rowling lives in the U.K. It rains there.
Use SELECT * FROM it, List<String> or the <think> tag in Settings > General.
The IV drip is a t and an m away, min or max.
他说：“好。”然后走了，哪儿也没去。
「こんにちは。」と彼は言った。
Das Paket wiegt 3,5 kg und kostet 12,99 €.
Am 3. Mai 2024 kommen 150 Gäste.
Die Firma hat 200 Mitarbeiter.
Wir treffen uns in 10 Minuten.
J'ai 25 ans.
Il y a 3 pommes sur la table.
Le train part à 8h30 !
¿Cuánto cuesta? Son 20 euros.
La reunión es a las 10:30.
Ho comprato 3 libri.
Eu tenho 2 irmãos.
Vendemos 40 libros ayer.
Ik heb 2 katten.
У меня 3 кошки.
iPhone 15를 샀어요.
मेरे पास 3 किताबें हैं।
من ۳ کتاب می‌خواهم.
""".strip().splitlines()
