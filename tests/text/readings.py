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
气温-5~3℃，风速5m/s，面积120㎡。 → 气温零下五到零上三摄氏度，风速五米每秒，面积一百二十平方米。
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

# Where a wrong guess would change the meaning.
GUESSES = _pairs("""
We counted 1875 spare chairs. → We counted eighteen hundred and seventy five spare chairs.
The hall seats 1650. → The hall seats sixteen hundred and fifty.
The plant employs 1985 full-time staff. → The plant employs nineteen hundred and eighty five full-time staff.
Its 2019 annual report was late. → Its twenty nineteen annual report was late.
用户名只能包含a-z0-9。 → 用户名只能包含a到z，零到九。
13:30 - 15:00: 自由活动。 → 十三点三十分到十五点: 自由活动。
10:00 - 12:00: 会議です。 → 十時から十二時: 会議です。
From 9:00 - 11:30: staff training. → From nine o'clock to eleven thirty: staff training.
我在学C++，也用g++编译。 → 我在学C加加，也用g加加编译。
C++20の新機能です。 → Cプラスプラス二十の新機能です。
We use C++17. → We use C plus plus seventeen.
That is 12 each (96 / 8). → That is twelve each (ninety six divided by eight).
每组9人（72 / 8），血压120 / 60。 → 每组九人（七十二除以八），血压一百二十斜杠六十。
角度是π/3，高是√3/2。 → 角度是π除以三，高是根号三除以二。
父节点是k/2，子节点是2k+1。 → 父节点是k除以二，子节点是二k加一。
快叫120！他打了120分。 → 快叫幺二零！他打了一百二十分。
着火了先打119，再打110。 → 着火了先打幺幺九，再打幺幺零。
匪警是110，急救电话是120。 → 匪警是幺幺零，急救电话是幺二零。
给12333打电话，或者找12345反映。 → 给幺二三三三打电话，或者找幺二三四五反映。
他打100分，我打120个字。 → 他打一百分，我打一百二十个字。
共有6! = 720种，而4!=24，且5!=4不对。 → 共有六的阶乘等于七百二十种，而四的阶乘等于二十四，且五不等于四不对。
I got 5! That is all. → I got five! That is all.
请计算10!的值。 → 请计算十的阶乘的值。
The ratio reduces to 7/12, so multiply by 3/11. → The ratio reduces to seven twelfths, so multiply by three elevenths.
The meeting moved to 5/12. → The meeting moved to May twelfth.
It changed to 5/12. → It changed to five slash twelve.
结果等于5/12，相当于7/12。 → 结果等于十二分之五，相当于十二分之七。
今日看点：年度总结-12月数据出炉。 → 今日看点：年度总结，十二月数据出炉。
Your login is anna_lee_9828. → Your login is anna lee nine eight two eight.
订单order_558213已发货。 → 订单order 五五八二幺三已发货。
Your customer number is 88213470. → Your customer number is eight eight two one three four seven zero.
Call us on 1300 655 506. → Call us on one three zero zero, six five five, five zero six.
Voucher 5529104 has expired. → Voucher five five two nine one zero four has expired.
Ordinance 2019-45 passed in 2024-04. → Ordinance twenty nineteen, forty five passed in twenty twenty four, zero four.
Expand y³ - 8 and (a + b) – 4. → Expand y cubed minus eight and (a plus b) minus four.
求x²-1的根。 → 求x的平方减一的根。
The $25 you paid is gone, and it's $5 now. → The twenty five dollars you paid is gone, and it's five dollars now.
They signed a £2bn deal for two $5 bills. → They signed a two billion pound deal for two five dollar bills.
走109国道去301医院。 → 走幺零九国道去三零幺医院。
今年618买了很多，他是985毕业的，不想996。 → 今年六幺八买了很多，他是九八五毕业的，不想九九六。
他考了618分，花了985元。 → 他考了六百一十八分，花了九百八十五元。
每次泡5分钟～10分钟，间隔2周～3周。 → 每次泡五分钟到十分钟，间隔两周到三周。
深度2厘米-3厘米，重5公斤 - 8公斤。 → 深度两厘米到三厘米，重五公斤到八公斤。
预计净利润5亿元-6亿元，亏损3000万元–4000万元。 → 预计净利润五亿元到六亿元，亏损三千万元到四千万元。
2020年增长-5%。 → 二零二零年增长负百分之五。
太好吃了~5分好评 → 太好吃了，五分好评
待ち時間は20分間〜30分間です。 → 待ち時間は二十分間から三十分間です。
公司23年一季度盈利，22年底上市，21财年亏损。 → 公司二三年一季度盈利，二二年底上市，二一财年亏损。
他工作了24年，10年3个月后退休。 → 他工作了二十四年，十年三个月后退休。
预计25年营收翻倍，预计20年内完成。 → 预计二五年营收翻倍，预计二十年内完成。
Rename the .env file, then install .NET today. → Rename the dot env file, then install dot NET today.
请保存为.wav格式，或者 .txt 文件。 → 请保存为点wav格式，或者点txt 文件。
体积=长*宽*高。 → 体积等于长乘宽乘高。
长方体的体积是长*宽*高。 → 长方体的体积是长乘宽乘高。
周长是2*π*r，面积是4π*9。 → 周长是二乘π乘r，面积是四π乘九。
体积约为288π cm³，密度是8 kg/m^3，面积3万km²。 → 体积约为两百八十八π立方厘米，密度是八千克每立方米，面积三万平方公里。
The volume is 36π cm³. → The volume is thirty six π cubic centimeters.
这颗彗星每1200年回归一次，每隔1234年一次。 → 这颗彗星每一千二百年回归一次，每隔一千二百三十四年一次。
1200年，他出生了。1900年也是。 → 一二零零年，他出生了。一九零零年也是。
从2016到2022，销量翻倍。 → 从二零一六到二零二二，销量翻倍。
价格从1999到2099元。 → 价格从一千九百九十九到两千零九十九元。
客服是4008123123，卡号6222021234567890。 → 客服是四零零八幺二三幺二三，卡号六二二二零二幺二三四五六七八九零。
我的单号是3076215480。 → 我的单号是三零七六二幺五四八零。
Pick [2] or [3]. → Pick two or three.
Choose [1] for sales, or reply with [4]. → Choose one for sales, or reply with four.
请选择[1]或[2]，回复[3]退订。 → 请选择一或二，回复三退订。
[1]か[2]を選んでください。 → 一か二を選んでください。
Transformers [1] are common [2]. → Transformers are common.
❌ Payment received → no: Payment received
Payment received ❌ → Payment received, no
✅ Tests pass, ❌ build signed. → Tests pass, no: build signed.
❌ 已收款 → 否：已收款
🚫 Smoking here → no: Smoking here
Hello.\\n<!-- note\\nThe rest has 2 lines. → Hello. note The rest has two lines.
<title> tags name a page. It has 2. → tags name a page. It has two.
广信股份(603599)发布公告，代码600519.SH。 → 广信股份(六零三五九九)发布公告，代码六零零五幺九.SH。
锂价33万元/吨，3元/股。 → 锂价三十三万元每吨，三元每股。
115%16=3，涨了5%。 → 一百一十五模十六等于三，涨了百分之五。
3/8妇女节放假，12/25是圣诞节。 → 三月八日妇女节放假，十二月二十五日是圣诞节。
会議は3/15に行います。 → 会議は三月十五日に行います。
タイムは3:45でした。 → タイムは三分四十五秒でした。
面积是3米x4米。 → 面积是三米乘四米。
東京[1]は首都です[2]。 → 東京は首都です。
解集是(-∞,1)，再乘以3！ → 解集是(负无穷大,一)，再乘以三的阶乘
It stores 1920 cubic meters. → It stores one thousand nine hundred and twenty cubic meters.
Use `[a-f0-9]`, sorted A-Z. → Use a to f, zero to nine, sorted A to Z.
The cosine is √2/2. → The cosine is the square root of two divided by two.
There are 4! = 24 ways. → There are four factorial equals twenty four ways.
We adopted ASU 2014-15. → We adopted ASU twenty fourteen, fifteen.
Pay your $3.50 fee. → Pay your three dollar and fifty cent fee.
The $25 you paid is gone. → The twenty five dollars you paid is gone.
票房3076215480。 → 票房三十亿七千六百二十一万五千四百八十。
客服是4008123123。 → 客服是四零零八幺二三幺二三。
面积是3m × 4m = 12m²。 → 面积是三米乘四米等于十二平方米。
如果 a 和 i 都是偶数，f(a) = a/2。 → 如果 a 和 i 都是偶数，f(a) 等于 a除以二。
Pay with my 7447 card. → Pay with my seven four four seven card.
Return queue[-1] or size - 1. → Return queue minus one or size minus one.
The mask is 1011011, or 1 << 6. → The mask is one zero one one zero one one, or one shifted left by six.
2-3树和0-1背包，元素在0-n 之间。 → 二杠三树和零杠一背包，元素在零到n 之间。
去798艺术区看H.264的展览。 → 去七九八艺术区看H.二六四的展览。
结果是 y1z2 - z1x2，即 sum/2。 → 结果是 y一z二减 z一x二，即 sum除以二。
共有10<sup>k</sup>个，M[1][0]是1。 → 共有十的k次方个，M 一、零是一。
在0 ~ x 之间，掩码为1010，返回404 Not Found。 → 在零到 x 之间，掩码为幺零幺零，返回四零四 Not Found。
离心率是\\frac{c}{2}，逆是P^{-1}。 → 离心率是c除以二，逆是P的负一次方。
就是1+1/4-3/8-5/12。 → 就是一加四分之一减八分之三减五除以十二。
V=1/3 *16π*6，即400米/(2+3)。 → V等于三分之一乘十六π乘六，即四百米除以(二加三)。
复飞波音737，撤销214牌照。 → 复飞波音七三七，撤销二幺四牌照。
得 y = x^4/4! - x。 → 得 y 等于 x的四次方除以四的阶乘减 x。
It is no gain - 6 = 2 * 3. → It is no gain - six equals two times three.
So 2 * 3 = 6 watts - just as rated. → So two times three equals six watts - just as rated.
同比增长63% -76%，播放720P电影。 → 同比增长百分之六十三到百分之七十六，播放七二零P电影。
1.2019年的大火 → 一，二零一九年的大火
We are here. Grab 2 lemons. → We are here. Grab two lemons.
Say <sub alias="web">WWW and the rest. → Say web WWW and the rest.
We moved to 48104 last spring. → We moved to four eight one zero four last spring.
Use the disk vol-20481234. → Use the disk vol two zero four eight one two three four.
It ran on a 68020. → It ran on a six eight zero two zero.
The population was 48104. → The population was forty eight thousand one hundred and four.
Then 73215 people voted. → Then seventy three thousand two hundred and fifteen people voted.
It stops at 65535. → It stops at sixty five thousand five hundred and thirty five.
The first four bits are 1011. → The first four bits are one zero one one.
See 10.5555/329522. → See one zero dot five five five five slash three two nine five two two.
Write 0x1F40 there. → Write zero x one F four zero there.
The server sent a redirect, a 302. → The server sent a redirect, a three zero two.
Give it permission 644 and port 8443. → Give it permission six four four and port eight four four three.
We follow IFRS 115 and offer a 403(b). → We follow IFRS one fifteen and offer a four oh three(b).
The shop is at 825 Harbor Crescent. → The shop is at eight twenty five Harbor Crescent.
Their number is 20 7946 0958. → Their number is two zero, seven nine four six, zero nine five eight.
Sales were $3.2 B. → Sales were three point two billion dollars.
We paid $41MM and $7 mn. → We paid forty one million dollars and seven million dollars.
Net income was $(212) million. → Net income was minus two hundred and twelve million dollars.
It is $-0.35 a share, or (4.5)%. → It is minus thirty five cents a share, or minus four point five percent.
Take $90 million - $20 million. → Take ninety million dollars dash twenty million dollars.
Expect $5 million - $8 million. → Expect five million to eight million dollars.
It covers FY26 - FY28. → It covers FY twenty six to FY twenty eight.
So $6 million / $3 million = 2. → So six million dollars divided by three million dollars equals two.
The rise is (90 - 75) / 75. → The rise is (ninety minus seventy five) divided by seventy five.
The script reads its first argument from $1. → The script reads its first argument from dollar one.
She ran a 10k, and 3M makes tape. → She ran a ten k, and three M makes tape.
Sales rose in Q3'21. → Sales rose in Q three'twenty one.
Use an 8" pan. → Use an eight inch pan.
He said "give me 8" and left. → He said "give me eight" and left.
The ratio of cats to dogs is 12:15. → The ratio of cats to dogs is twelve to fifteen.
It works on IPv4/6 and Mistral-0.3-7B. → It works on IPv four slash six and Mistral zero point three, seven B.
Add 4 -6 drops and 1 t salt. → Add four to six drops and one t salt.
The rate went 4% -> 6%. → The rate went four percent to six percent.
Test whether n % 3 is zero. → Test whether n modulo three is zero.
Set it to 2e-5. → Set it to two times ten to the power of minus five.
你记一下，62384917。 → 你记一下，六二三八四九幺七。
用户7730418265昨天退货了。 → 用户七七三零四幺八二六五昨天退货了。
当年的68020很贵。 → 当年的六八零二零很贵。
人口是62384917，确诊48213例。 → 人口是六千二百三十八万四千九百一十七，确诊四万八千二百一十三例。
它的低四位是1101。 → 它的低四位是幺幺零幺。
接口返回了502。 → 接口返回了五零二。
我们用 Radeon 6850 和 ax-210。 → 我们用 Radeon 六八五零和 ax 二幺零。
他在360工作，可以360度旋转。 → 他在三六零工作，可以三百六十度旋转。
销量超过2018年，延续了2019年的势头。 → 销量超过二零一八年，延续了二零一九年的势头。
预计24-26年净利翻倍。 → 预计二四到二六年净利翻倍。
减去20后还剩5。 → 减去二十后还剩五。
他2019.9入学。 → 他二零一九点九入学。
这台是16:10的屏幕，所以16:10再来取。 → 这台是十六比十的屏幕，所以十六点十分再来取。
通话记录是14:25。 → 通话记录是十四点二十五分。
内存8g，缓存256m。 → 内存八g，缓存两百五十六m。
面粉200g，绳子长30m。 → 面粉两百克，绳子长三十米。
功率65W，摄像头500W像素，只卖了30W。 → 功率六十五瓦，摄像头五百万像素，只卖了三十W。
产能3万吨/年，房费280/晚。 → 产能三万吨每年，房费两百八十每晚。
大约要半小时-1小时，早餐7:00--9:00。 → 大约要半小时到一小时，早餐七点到九点。
净利润-3,250,000元，函数返回-1。 → 净利润负三百二十五万元，函数返回负一。
化简得12-5y。 → 化简得十二减五y。
学习率是3e-4。 → 学习率是三乘十的负四次方。
那是1970s的事。 → 那是一九七零年代的事。
把 max connections of the pool 设置为 8。 → 把 max connections of the pool 设置为八。
学習率は1e-3です。 → 学習率は一かける十のマイナス三乗です。
Growth = (New sales - Old sales) / Old sales → Growth equals (New sales minus Old sales) divided by Old sales
Turnover = FY18 Net Revenue / Average stock → Turnover equals FY eighteen Net Revenue divided by Average stock
Use (Final value - Cost) / Cost for 2 years. → Use (Final value minus Cost) divided by Cost for two years.
It is (End / Start)^(1/n) - 1. → It is (End divided by Start) to the power of (one divided by n) minus one.
Set the type=e2-small. → Set the type equals e two-small.
☒ Annual report for 2 years → Annual report for two years
Test $(($1 % 2)) for zero. → Test $((dollar one modulo two)) for zero.
增长率 = (今年收入 - 去年收入) / 去年收入 → 增长率等于 (今年收入减去年收入) 除以去年收入
终值 = 本金 * (1 + 利率)^年数 → 终值等于本金乘 (一加利率)乘方年数
5月9日 - 5月2日 = 7天。 → 五月九日减五月二日等于七天。
调用calc(8.75-8.25)和calc(10-4)。 → 调用calc(八点七五杠八点二五)和calc(十杠四)。
装了2×4G-1600的内存。 → 装了二乘四G 一千六百的内存。
这款电脑有1394接口。 → 这款电脑有幺三九四接口。
他是 88 年生人，19 年 6 月毕业。 → 他是八八年生人，一九年六月毕业。
项目将于24-26年投产，22年3-9月停工。 → 项目将于二四到二六年投产，二二年三到九月停工。
适合3/4岁的孩子，单价12元/kg。 → 适合三、四岁的孩子，单价十二元每kg。
走的是 UDP/443。 → 走的是 UDP/四四三。
物流很快，给五分～ → 物流很快，给五分
営業は10時～ → 営業は十時から
每人分到7//2=3个。 → 每人分到七除以二等于三个。
增幅 =（今年-去年）/ 去年的总数 → 增幅等于（今年减去年）除以去年的总数
方差是σ^2，且z<-(a+b)。 → 方差是σ的平方，且z小于负(a加b)。
上限是 m+k，下限是 m-k。 → 上限是 m加k，下限是 m减k。
在7001、7002端口启动。 → 在七零零幺、七零零二端口启动。
一页是4K个字节。 → 一页是四K个字节。
时区设为+08:00。 → 时区设为加八小时。
Boeing will raise 787 output. → Boeing will raise seven eight seven output.
It is (6 GB)/(2 hrs). → It is (six gigabytes) divided by (two hours).
So mid = (a + b) // 2. → So mid equals (a plus b) divided by two.
She holds H-1B status. → She holds H one B status.
See exhibit 10.4B for it. → See exhibit ten point four B for it.
See Rules 13d-3 and 13d-5. → See Rules thirteen d three and thirteen d five.
We use Teams, Office 365 and h.264. → We use Teams, Office three sixty five and h.two sixty four.
气压是98250帕。 → 气压是九万八千二百五十帕。
修改 conf.d/20 文件。 → 修改 conf.d/二十文件。
档位：1G —> 8。 → 档位：一G, 八。
重新装了2g的条子。 → 重新装了两g的条子。
Heat it (80-90°C / 190 F). → Heat it (eighty to ninety degrees Celsius / one hundred and ninety F).
See Rule 12b-2 and file number 1-44. → See Rule twelve b two and file number one, forty four.
The sum grows as (1 + r)**12 does. → The sum grows as (one plus r) to the power of twelve does.
Take 10**-3 or (a)**n. → Take ten to the power of minus three or (a) to the power of n.
结果是(1+0.05)**10，即2**3**2。 → 结果是(一加零点零五)的十次方，即二的立方的平方。
比如[1, 2, 3]是一个输入。 → 比如一, 二, 三是一个输入。
For example, [4, 5, 6] is sorted. → For example, four, five, six is sorted.
It is 3\\ cm or 30 \\text{ mm}. → It is three centimeters or thirty millimeters.
So \\sqrt{9} is 3. → So the square root of nine is three.
Use \\frac{x^{2}}{4} \\times \\alpha. → Use (x to the power of two) divided by four times alpha.
Open C:\\text\\sum now. → Open C: backslash text backslash sum now.
We get $\\text{gain} = \\frac{\\text{net sum}}{4} = 1$. → We get gain equals (net sum) divided by four equals one.
### 2.3. 配置环境 → 二点三，配置环境
(2). 打开设置。 → (二). 打开设置。
The cache is fast.<sup><a href="#n">1</a></sup> It has 2 parts. → The cache is fast. It has two parts.
价格在0.5~~0.8元之间。 → 价格在零点五到零点八元之间。
涨幅为3% 2024年再涨。 → 涨幅为百分之三、二零二四年再涨。
Good job :+1: on part 2. → Good job on part two.
请升级到3.x版本。 → 请升级到三点x版本。
The fare is NZ$40. → The fare is forty New Zealand dollars.
Then it is -2x - 5y. → Then it is minus two x minus five y.
让-35乘以2。 → 让负三十五乘以二。
等级分为L1-L5，延迟是T2-T1。 → 等级分为L一到L五，延迟是T二杠T一。
Go back to HEAD~2 now. → Go back to HEAD~two now.
Stop the instance i-20481234. → Stop the instance i two zero four eight one two three four.
Check that maxSize - items.length is 0. → Check that maxSize minus items.length is zero.
地址是北街6-2号。 → 地址是北街六杠二号。
这是2/10年期的利差。 → 这是二斜杠十年期的利差。
The area is AB * CD over 2. → The area is AB times CD over two.
金额 = 单价 x 20%。 → 金额等于单价乘百分之二十。
Use a subnet of size /27 here. → Use a subnet of size slash twenty seven here.
The side is 8/sin(A). → The side is eight divided by sin(A).
选手#3：120分。 → 选手三，一百二十分。
已获得20K+ Star，增长50%+。 → 已获得二十K加 Star，增长百分之五十加。
请找出==没有==付款的3个人。 → 请找出没有付款的三个人。
他参加了401(k)计划。 → 他参加了四零幺(k)计划。
先加上73215，再将48104除以2。 → 先加上七万三千二百一十五，再将四万八千一百零四除以二。
页面出现404。 → 页面出现四零四。
用户2317提交了问题#1428。 → 用户二三幺七提交了问题幺四二八。
共下架1203款应用。 → 共下架一千二百零三款应用。
环比2024Q1下降。 → 环比二零二四Q一下降。
这座城始建于868年。 → 这座城始建于八六八年。
未来10-15年有望翻倍。 → 未来十到十五年有望翻倍。
我是18年本科毕业的。 → 我是一八年本科毕业的。
这是RFC 7231对缓存的定义。 → 这是RFC 七二三幺对缓存的定义。
SHA-2家族更安全。 → SHA 二家族更安全。
手续费为3元/手。 → 手续费为三元每手。
Amounts are in 1,000s. → Amounts are in thousands.
The postcode is nw16xe. → The postcode is nw one six xe.
Take train TR4005. → Take train TR four zero zero five.
Try 73215 divided by 5. → Try seventy three thousand two hundred and fifteen divided by five.
此时列表是[105,230]。 → 此时列表是一百零五, 两百三十。
延迟在200ms-2s之间。 → 延迟在两百毫秒到两秒之间。
时长可设为5m或10m。 → 时长可设为五m或十m。
JDK 11/17的区别不大。 → JDK 十一斜杠十七的区别不大。
内部类持有 this$0 引用。 → 内部类持有 this$零引用。
条件是 code = '518052'。 → 条件是 code 等于 '五幺八零五二'。
约有(N-1)/N的数据。 → 约有(N减一)除以N的数据。
写入达到3000/s。 → 写入达到三千每秒。
It costs Rs.75 or $9/share. → It costs seventy five rupees or nine dollars per share.
So $a \\lt 3$ holds. → So a less than three holds.
It is 4 \\space kg. → It is four kilograms.
它在 GitHub 有 Star 128K+。 → 它在 GitHub 有 Star 一百二十八K加。
| Works on day 1 | :+1: | → Works on day one, yes
每次选出 1/10 其他节点。 → 每次选出十分之一其他节点。
Try calculating 70-900. → Try calculating seventy minus nine hundred.
It simplifies to 8 - 3. → It simplifies to eight minus three.
Ring the desk -01632960001. → Ring the desk -zero one six three two nine six zero zero zero one.
Cost = price of 2-inch pipe * length → Cost equals price of two-inch pipe times length
胜率是'.750'。 → 胜率是'点七五零'。
*ST华南今天涨了3%。 → 星ST华南今天涨了百分之三。
条件是 a > 0 && b > 0。 → 条件是 a 大于零且 b 大于零。
今天买入3w股。 → 今天买入三万股。
Fetch /orders/5821 from localhost:4173. → Fetch /orders/five eight two one from localhost:four one seven three.
The string "4826" has userid=7315. → The string "four eight two six" has userid equals seven three one five.
Start it with --port=4173. → Start it with --port equals four one seven three.
755 - Only you may write. → seven five five - Only you may write.
We got an HTTP 502 status. → We got an HTTP five zero two status.
The hash is 9f412ab7c3. → The hash is nine f four one two ab seven c three.
Ping fe80::1 now. → Ping fe eight zero colon colon one now.
Use 10.20.x.x here. → Use one zero dot two zero dot x dot x here.
The postcode is cb10th. → The postcode is cb one zero th.
It is at 212 orchard road. → It is at two twelve orchard road.
Take Biology 101, then rest. → Take Biology one oh one, then rest.
Come at 945 pm. → Come at nine forty five PM.
Her lap was 1:31.406. → Her lap was one thirty one point four zero six.
They had a 4-12 record. → They had a four, twelve record.
Sugar is C12H22O11. → Sugar is C twelve H twenty two O eleven.
Now add the 315h to it. → Now add the three fifteen h to it.
Try subtracting 1764 from it. → Try subtracting one thousand seven hundred and sixty four from it.
Take 2^(k-1), not 2^k - 1. → Take two to the power of (k minus one), not two to the power of k minus one.
Use cost[k + 1] or `row[n-2]`. → Use cost(k plus one) or row(n minus two).
Try 8 - 3 x 2 first. → Try eight minus three times two first.
It is 3 * (90 calls / 2 days). → It is three times (ninety calls divided by two days).
The volume is (5/3)π. → The volume is (five slash three)π.
It was 95/60, or 17/400. → It was ninety five over sixty, or seventeen slash four hundred.
Try 12x50000 next. → Try twelve times fifty thousand next.
It is 2.5E+3 now. → It is two point five times ten to the power of three now.
We get $\\sum_{k=1}^{n} \\frac{ab}{7}$. → We get sum from k equals one to n of ab divided by seven.
So it is ($90-$15). → So it is (ninety dollars dash fifteen dollars).
Send line 2 > notes.txt now. → Send line two > notes dot txt now.
Costs are in 000's. → Costs are in thousands.
See [[4\\]](https://example.com/a) for it. → See four for it.
我们被换到了隔壁6217，住在315的人很吵。 → 我们被换到了隔壁六二幺七，住在三幺五的人很吵。
评分3172，温差是-1357。 → 评分三千一百七十二，温差是负一千三百五十七。
这只股票跟着601888涨。 → 这只股票跟着六零幺八八八涨。
导出20230401~20230402的记录。 → 导出二零二三零四零幺到二零二三零四零二的记录。
时间戳是1700000123456。 → 时间戳是幺七零零零零零幺二三四五六。
映射写成9090:9090。 → 映射写成九千零九十，九千零九十。
他的手机是139xxxx2468。 → 他的手机是幺三九，二四六八。
这一栏是'0-3'，那一栏是7-2。 → 这一栏是'零杠三'，那一栏是七杠二。
客队战绩是1-4。 → 客队战绩是一比四。
先算3加4：3+4=7。 → 先算三加四，三加四等于七。
见列王纪上18:21。 → 见列王纪上十八，二十一。
表里有800w记录，风扇功率40w。 → 表里有八百w记录，风扇功率四十w。
这篇有12.5W的热度。 → 这篇有十二点五W的热度。
24年公司扭亏，25年的经验很宝贵。 → 二四年公司扭亏，二十五年的经验很宝贵。
我们4/5入住，它支持4/8K。 → 我们四月五日入住，它支持四斜杠八K。
支持HTTP/2/3。 → 支持HTTP/二斜杠三。
发表于2022-03-0809:15。 → 发表于二零二二年三月八日、九点十五分。
任期2018.07 - 2021.06。 → 任期二零一八点零七到二零二一点零六。
令left=left-1，长度是item_count-1。 → 令left等于left减一，长度是item count减一。
均值是总分/(人数-2)。 → 均值是总分/(人数减二)。
大小是2^depth。 → 大小是二的depth次方。
这台卖5999，23年的积蓄花了1/3早已不剩。 → 这台卖五千九百九十九，二十三年的积蓄花了三分之一早已不剩。
算（1/2）*（1/3）+（1/4）*（1/5）。 → 算（二分之一）乘（三分之一）加（四分之一）乘（五分之一）。
标间280一晚，水2.5一瓶。 → 标间两百八十、一晚，水二点五、一瓶。
So y = (-c + √|k|). → So y equals ( minus c plus the square root of the absolute value of k ).
Match `^[a-z.]+$` here. → Match caret open a dash z dot close plus dollar here.
用`[0-9]{2}`匹配。 → 用左括号零杠九右括号左括号二右括号匹配。
We know $sin(2) < 1$ holds. → We know sin(two) less than one holds.
Pay (6 days / 2 weeks) x 3. → Pay (six days slash two weeks) times three.
The pairs are 00, 01, 10 and 11. → The pairs are zero zero, zero one, one zero and one one.
It shows 503 Service Unavailable. → It shows five zero three Service Unavailable.
Buy 4 boxes x 6 eggs. → Buy four boxes times six eggs.
That is 30 eggs / 6 eggs per box. → That is thirty eggs slash six eggs per box.
So 2H2 + O2 -> water. → So two H two plus O two to water.
It is 8 bags * Rs. 20. → It is eight bags times Rs. twenty.
Show the calculation for 9000-58. → Show the calculation for nine thousand minus fifty eight.
Renew the X.509 keys. → Renew the X.five oh nine keys.
Escape the `/` sign. → Escape the slash sign.
好像307没人。 → 好像三零七没人。
区间-40至85。 → 区间负四十至八十五。
排名5=>2，从v1 -> v2。 → 排名五到二，从v一到v二。
我们24/7在线，是4*酒店。 → 我们七乘二十四在线，是四星酒店。
区间是[[1,3],[4,6]]。 → 区间是一,三; 四,六。
""")

# With no cue, a reading that suits every meaning.
DEFAULTS = _pairs("""
Print rowData[2] and f(names[3]) twice. → Print rowData two and f(names three) twice.
The sky is blue[1]. Water (a liquid) is wet[2]. → The sky is blue. Water (a liquid) is wet.
Keep the subset [3, 7] for now. → Keep the subset three, seven for now.
Net pay = gross pay - taxes / months worked → Net pay equals gross pay minus taxes divided by months worked
So x = 5 and the plan is simple - Keep going. → So x equals five and the plan is simple - Keep going.
So x + 1 = 3 -> 2x = 4. → So x plus one equals three, two x equals four.
Total = $40-$90. → Total equals forty to ninety dollars.
满分是10，我只能打-20。 → 满分是十，我只能打负二十。
样品-3已经送检。 → 样品杠三已经送检。
增速在-5%--3%之间。 → 增速在负百分之五到负百分之三之间。
当0<|t-2|<δ时成立。 → 当零小于 t减二的绝对值小于δ时成立。
这是一棵B+树，共3层。 → 这是一棵B加树，共三层。
每次增加1/size，范围是0~limit。 → 每次增加一除以size，范围是零到limit。
结果是40%*50% + 10%*20%。 → 结果是百分之四十乘百分之五十加百分之十乘百分之二十。
共有2<sup>b</sup>种，记作a<sub>n-1</sub>。 → 共有二的b次方种，记作a n减一。
用[^0-9]匹配。 → 用左括号脱字符零杠九右括号匹配。
Connect to db:5400 now. → Connect to db:five four zero zero now.
The workers use 7420 and 7421. → The workers use seventy four twenty and seventy four twenty one.
It has license number 381204. → It has license number three eight one two zero four.
缺席的有3107、3112和3120。 → 缺席的有三幺零七、三幺幺二和三幺二零。
依次是1299、1399和1499元。 → 依次是一千二百九十九、一千三百九十九和一千四百九十九元。
端口范围是20001~21000。 → 端口范围是二零零零幺到二幺零零零。
他们在751园区办展。 → 他们在七五幺园区办展。
它能以0-60公里的时速行驶。 → 它能以零到六十公里的时速行驶。
片段0:45-1:10很精彩。 → 片段零、四十五到一、十很精彩。
夜班是0:00-8:00，凌晨0:30休息。 → 夜班是零点到八点，凌晨零点三十分休息。
The intro (0:20 - 2:00) is slow. → The intro (zero twenty to two oh oh) is slow.
那天是5/6，请看第3/10页。 → 那天是五斜杠六，请看第三斜杠十页。
Plot: 7/10 → Plot: seven out of ten
公司于20×6年成立。 → 公司于二十X六年成立。
We expect $40 to $45 million. → We expect forty to forty five million dollars.
It lies between $1.1 and $1.3 billion. → It lies between one point one and one point three billion dollars.
It weighs 2,500,000,000,000,000 tons. → It weighs two quadrillion five hundred trillion tons.
某某股份(601800)今日发布公告。 → 某某股份(六零幺八零零)今日发布公告。
这家公司（300200）明天复牌。 → 这家公司（三零零二零零）明天复牌。
最后一条消息是1712345678901-3。 → 最后一条消息是幺七幺二三四五六七八九零幺杠三。
常见的状态码有200、302、403。 → 常见的状态码有二零零、三零二、四零三。
本次回购不超过12，345，678股。 → 本次回购不超过一千二百三十四万五千六百七十八股。
""")

# Signs, brackets and numbers that carry meaning, beside their lookalikes that do not.
SIGNS = _pairs("""
若m∈M且n∉M，则M∩N有2个元素。 → 若m属于M且n不属于M，则M交N有两个元素。
已知∠ABC=60°，AB⊥CD，且△ABC≌△DEF。 → 已知角ABC等于六十度，AB垂直于CD，且三角形ABC全等于三角形DEF。
证明：∵a≧2，∴a⋅b≫1。 → 证明：因为a大于等于二，所以a乘b远大于一。
当x→0时，结果是⌊n/2⌋。 → 当x趋于零时，结果是 n除以二向下取整。
If k ∈ S and A ⊆ B, then A ∪ B has 3 items. → If k in S and A is a subset of B, then A union B has three items.
太棒了(≧∇≦)，给5分。 → 太棒了(≧∇≦)，给五分。
总耗时是t2-t1，还剩n-k个。 → 总耗时是t二减t一，还剩n减k个。
The wait is t2-t1 at most. → The wait is t two minus t one at most.
税后收益要乘（1-税率），置信度是1-α。 → 税后收益要乘（一减税率），置信度是一减α。
末尾的下标是元素个数 - 1。 → 末尾的下标是元素个数减一。
先查N(-d1)，再比较a-b的符号。 → 先查N(负d一)，再比较a杠b的符号。
用 ls -l 看2个文件，评级降为AA-。 → 用 ls 杠l 看两个文件，评级降为AA减。
解集满足-2<x<3，且 i<len。 → 解集满足负二小于x小于三，且 i小于len。
若收入>成本，就选方案2对账。 → 若收入大于成本，就选方案二对账。
依次点击设置>通用，再输入<您的订单编号>，共8位。 → 依次点击设置>通用，再输入<您的订单编号>，共八位。
条件是|x-3|=2，而P(A|B)=0.5。 → 条件是 x减三的绝对值等于二，而P(A|B)等于零点五。
判断n&1和k%m的值。 → 判断n与一和k模m的值。
锁住的范围是(5, 10]和[20, 30)。 → 锁住的范围是(五, 十)左开右闭和(二十, 三十)左闭右开。
浓度是2.5×10-4，位于北纬31°14′。 → 浓度是二点五乘十的负四次方，位于北纬三十一度十四分。
| 事务 | √ | × | 2项 | → 事务, 是, 否, 两项
第2题是错的（×），符号有+，-，×，÷。 → 第二题是错的（否），符号有加，-，乘，除以。
他住在××路2号。 → 他住在XX路二号。
血糖↑，销量▼3%。 → 血糖上升，销量下降百分之三。
本期净利润为(2,468)万元。 → 本期净利润为负两千四百六十八万元。
| 汇兑损益 | (1,350) | (42.5) | (6.1%) | → 汇兑损益, 负一千三百五十, 负四十二点五, 负百分之六点一
Free cash flow was ($2,150) last year. → Free cash flow was minus two thousand one hundred and fifty dollars last year.
Sales ($900) rose to 45 (3%). → Sales (nine hundred dollars) rose to forty five (three percent).
3.100元以下不包邮 → 三，一百元以下不包邮
2.30分钟后关火 → 二，三十分钟后关火
2.50元一斤 → 二点五零元一斤
Ⅱ. 注册资本不低于5亿元 → 二. 注册资本不低于五亿元
⑵先交3份材料 → 二, 先交三份材料
比例是〔90－30〕÷〔8－2〕。 → 比例是（九十减三十）除以（八减二）。
初始值是$cost[i-1] + 1$，总数是 $ a_n = 2 $ 个。 → 初始值是cost(i减一) 加一，总数是 a n 等于两个。
求$\\sum_{i=1}^{n} i$和$\\binom{5}{2}$的值。 → 求累加从 i等于一到 n，i和C( 五, 二 )的值。
均值$\\overline{x}=3$，方根是$\\sqrt[3]{8}$。 → 均值x bar 等于三，方根是( 八 )的一除以三次方。
这家店是97年开业的，我们合作18年了。 → 这家店是九七年开业的，我们合作十八年了。
23Q2和1H24都盈利，对应24/25/26年业绩。 → 二三Q二和一H二四都盈利，对应二四、二五、二六年业绩。
她等待26年终于团聚，产权是99年。 → 她等待二十六年终于团聚，产权是九十九年。
我住1608房，朋友的房间（305）很吵。 → 我住幺六零八房，朋友的房间（三零五）很吵。
发送102到10010，执行GB/T 28001-2011。 → 发送幺零二到幺零零幺零，执行GB/T 二八零零幺杠二零幺幺。
地址是幸福小区2栋3单元。 → 地址是幸福小区二栋三单元。
营业时间是7点半-9点，周一-周五，上午9点-下午5点。 → 营业时间是七点半到九点，周一到周五，上午九点到下午五点。
月薪8千-1万，重500克-2公斤。 → 月薪八千到一万，重五百克杠两公斤。
税率为（13%），税额为（46.8）万元。 → 税率为（百分之十三），税额为（四十六点八）万元。
其中4月-3%，第2周-6%。 → 其中四月负百分之三，第二周负百分之六。
夜里-4~6℃。 → 夜里零下四到零上六摄氏度。
本月盈亏-300，余额¥-20。 → 本月盈亏负三百，余额负二十元。
心率是90次/min，运价是40美分/蒲式耳。 → 心率是九十次每min，运价是四十美分每蒲式耳。
流速是3m * 2m/s = 6。 → 流速是三米乘两米每秒等于六。
""")

# Neighbours that must not be taken for one number, sum, time or ratio, and signs that must not go unsaid.
NEIGHBOURS = _pairs("""
方案1：3年期定存，问题2：15个苹果。 → 方案一，三年期定存，问题二，十五个苹果。
上季度（Q3：11.5%）更高。 → 上季度（Q三，百分之十一点五）更高。
骑手12:30配送，两种酒按1:2调制。 → 骑手十二点三十分配送，两种酒按一比二调制。
差额为3500-2800，即500-200。 → 差额为三千五百减两千八百，即五百减两百。
要求9-11点送到，再计算1-6月的收入。 → 要求九到十一点送到，再计算一到六月的收入。
计算2020-2022年的增速。 → 计算二零二零到二零二二年的增速。
按T-1日净值算，YoY-3%，利率是LPR-20BP。 → 按T减一日净值算，YoY负百分之三，利率是LPR负二十BP。
期限利差看10Y-2Y，再化简a-2b。 → 期限利差看十Y杠二Y，再化简a杠二b。
本期亏损-2000万，旋转角度-30度。 → 本期亏损负两千万，旋转角度负三十度。
抢到锁后计数器-1，再用kill -9结束。 → 抢到锁后计数器减一，再用kill 杠九结束。
-2个鸡蛋 → 两个鸡蛋
班车从早5:30-晚6:30都有。 → 班车从早五点三十分到晚六点三十分都有。
当a!=1且state!=2时，x！=0。 → 当a不等于一且state不等于二时，x不等于零。
条件是x<5||y>3，再算hash ^ 16和count(*)。 → 条件是x小于五或y大于三，再算hash 异或十六和count(星号)。
单价*数量=总价，本金*利率=利息。 → 单价乘数量等于总价，本金乘利率等于利息。
范围是[-128,127]和[1,100)，上界是+∞。 → 范围是负一百二十八, 一百二十七和(一, 一百)左闭右开，上界是正无穷大。
数组是1,2,100,200，再调用range(1,101)。 → 数组是一, 二, 一百, 两百，再调用range(一, 一百零一)。
置信区间为(95.2,104.8)。 → 置信区间为(九十五点二,一百零四点八)。
共有1，500多辆车，收入10 000元。 → 共有一千五百多辆车，收入一万元。
股本是123，456，789股。 → 股本是一亿二千三百四十五万六千七百八十九股。
卡号后四位是1200，有效期是08/26。 → 卡号后四位是幺二零零，有效期是零八斜杠二十六。
取件码为12-3456。 → 取件码为幺二，三四五六。
请发送短信到106980012345。 → 请发送短信到幺零六九八零零幺二三四五。
请致电(555) 567-8901。 → 请致电五五五，五六七，八九零幺。
返回500表示出错，302 Found表示跳转。 → 返回五零零表示出错，三零二 Found表示跳转。
这8位存的是10000010，标准是GB1234-1996。 → 这八位存的是幺零零零零零幺零，标准是GB幺二三四杠幺九九六。
我卡里还有3568，上次扣了我1288。 → 我卡里还有三千五百六十八，上次扣了我一千二百八十八。
这台是3799入手的。 → 这台是三千七百九十九入手的。
监听端口后，队列的长度为128。 → 监听端口后，队列的长度为一百二十八。
超出部分5元/GB，年化3.65%/年，限额5万/日。 → 超出部分五元每GB，年化百分之三点六五每年，限额五万每日。
美元/人民币升到7.2。 → 美元/人民币升到七点二。
负债率为4500/9000，延迟1/30秒，增量是1/n。 → 负债率为四千五百除以九千，延迟三十分之一秒，增量是一除以n。
3/4季度回暖，1/2线城市最快，类型有1/2/4/8几种。 → 三斜杠四季度回暖，一斜杠二线城市最快，类型有一、二、四、八几种。
预计2023/24/25年增长，19年投产，18~20年盈利。 → 预计二零二三、二四、二五年增长，一九年投产，一八到二零年盈利。
融资$5M，写入1kw行，车在4s店。 → 融资五M美元，写入一kw行，车在四s店。
来2两肉，打85折，看第1、2点。 → 来二两肉，打八五折，看第一、二点。
⼀共3个。 → 一共三个。
买了个苹果6s。 → 买了个苹果六s。
请找95588人工客服，或者打广州10000。 → 请找九五五八八人工客服，或者打广州幺零零零零。
网速太慢，才走了300m，一共20481k。 → 网速太慢，才走了三百m，一共两万零四百八十一k。
推荐$4 库 \\times 8 表$，每月$5或$6。 → 推荐四库乘八表，每月五美元或六美元。
I dialed 1207 and paid RMB 40 yuan, not ¥50 yuan. → I dialed one two zero seven and paid forty yuan, not fifty yuan.
18602943700 → one eight six zero two nine four three seven zero zero
Solve |x + 3| < 5. → Solve the absolute value of x plus three less than five.
So (3z - y) = - (y / 2). → So (three z minus y) equals minus (y divided by two).
Use B(n-1-i) = 4. → Use B(n minus one minus i) equals four.
""")

READINGS = ENGLISH + CHINESE + JAPANESE + MIXED + MARKUP + GUESSES + DEFAULTS + SIGNS + NEIGHBOURS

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
Compra 2 panes.
Kaufe 2 Brote.
Beli 3 roti.
Prends 2 pains.
Aggiungi 2 uova.
У меня 3 кошки.
iPhone 15를 샀어요.
मेरे पास 3 किताबें हैं।
من ۳ کتاب می‌خواهم.
""".strip().splitlines()
