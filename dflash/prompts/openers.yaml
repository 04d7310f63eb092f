# Model-written. In each kind of request, any frame takes any subject, and the target writes the rest.
programs:
  frames:
    - "Write a {} function that"
    - "Implement a class in {} that"
    - "I need a {} script to"
    - "In {}, how do I"
    - "Refactor this {} code so that"
    - "Why does this {} code fail?\n\n```"
    - "Review this {} code:\n\n```"
    - "Complete this {} code:\n\n```"
    - "Write unit tests in {} for"
    - "Explain what this {} code does:\n\n```"
    - "My {} program is too slow. It"
    - "Port the following to {}:\n\n```"
    - "I get this error in {}:"
    - "Using only the standard library of {}, write"
    - "Write a command-line tool in {} that"
  subjects: [Python, Python 3, JavaScript, TypeScript, Java, C, C++, C#, Go, Rust, Kotlin, Swift, Ruby, PHP, Bash,
    PowerShell, R, Scala, Lua, Dart]
  later:
    - Now add error handling.
    - Write tests for that.
    - Can you make it faster?
    - Explain it line by line.
    - What are the edge cases?
    - Rewrite it with comments and clearer names.
    - That fails on empty input. Fix it.
    - What is its time complexity?

tools:
  frames:
    - "How do I configure {} so that"
    - "Show me an example of using {} to"
    - "I am new to {}, and I want to"
    - "We use {} in production, and"
    - "What is the difference between {} and"
    - "After upgrading {}, I see"
    - "What are good practices in {} for"
    - "Help me debug a problem with {}:"
    - "Design a system with {} that"
    - "Write a step-by-step guide to {} for"
  subjects: [SQL, PostgreSQL, MySQL, SQLite, MongoDB, Redis, Kafka, Elasticsearch, Spark, Airflow, pandas, NumPy, PyTorch,
    scikit-learn, Matplotlib, Django, Flask, FastAPI, React, Vue, Node.js, Spring Boot, CSS, GraphQL, OAuth, Docker,
    Kubernetes, Terraform, Ansible, Git, GitHub Actions, nginx, systemd, SSH, Linux, Android, Unity, Excel, LaTeX,
    regular expressions]
  later:
    - Show me the complete example.
    - That did not work. What else could it be?
    - Is there a simpler way?
    - How would I test that?
    - What are the security risks?
    - Give me just the commands.

word problems:
  frames:
    - "{} has"
    - "{} buys"
    - "{} earns $"
    - "{} travels"
    - "{} needs"
    - "Last year, {} had"
    - "Every day, {} makes"
    - "On Monday, {} sold"
    - "Solve this step by step. {} spends"
    - "{} wants to divide"
    - "{} saves"
    - "It takes {}"
  subjects: [Aisha, Ben, Carla, Dmitri, Elena, Farid, Grace, Hiro, Ines, Jamal, Kate, Luis, Mei, Noah, Olga, Priya, Sam,
    Tariq, Uma, Wei, A bakery, A factory, A school, A library, A farmer, A cyclist, A teacher, A painter, A company,
    A football club]
  later:
    - Check your answer another way.
    - What if every number were doubled?
    - Explain the second step in more detail.
    - Write it as an equation.
    - Give me a similar problem, and solve it.

mathematics:
  frames:
    - "Solve this problem about {}:"
    - "Here is an exam question on {}. Find"
    - "Using {}, prove that"
    - "I am stuck on an exercise about {}. Let"
    - "Use {} to calculate"
    - "Give a worked example of {} in which"
    - "Is this argument about {} correct?"
    - "A competition problem on {}: Suppose"
  subjects: [fractions, percentages, ratios, linear equations, quadratic equations, inequalities, polynomials, logarithms,
    sequences, series, limits, derivatives, integrals, differential equations, vectors, matrices, eigenvalues,
    complex numbers, triangles, circles, trigonometry, probability, Bayes' rule, expected values, hypothesis tests,
    regression, combinatorics, graphs, induction, prime numbers, modular arithmetic, sets, logic, recurrences,
    optimization, kinematics, circuits, thermodynamics, stoichiometry, compound interest]
  later:
    - Why is that step allowed?
    - Can you verify the result?
    - Generalize it.
    - Is there a shorter solution?
    - I get a different answer. Go through it again.

knowledge:
  frames:
    - "I am studying {}. Why"
    - "Explain how {} affects"
    - "What are common misconceptions about {} and"
    - "Compare {} with"
    - "I have a question about {}. What"
    - "Give me an overview of {}, with attention to"
    - "What does the evidence say about {} and"
    - "Write a quiz on {} for"
    - "Argue for and against the claim that {}"
    - "Make a table of the main ideas in {}, showing"
    - "Explain {} to a"
    - "How has {} changed since"
  subjects: [evolution, genetics, the immune system, vaccines, sleep, nutrition, the brain, memory, ecology,
    climate change, the weather, plate tectonics, the oceans, astronomy, relativity, quantum mechanics, nuclear power,
    solar energy, batteries, organic chemistry, materials science, aviation, the internet, cryptography,
    machine learning, robotics, inflation, taxation, central banking, international trade, the stock market,
    game theory, democracy, contract law, copyright, privacy law, human rights, migration, urban planning, education,
    ethics, Stoicism, Buddhism, linguistics, ancient Egypt, the Roman Empire, the Silk Road, the Mongol Empire,
    the Renaissance, the Industrial Revolution, colonialism, the Cold War, architecture, painting, jazz, cinema,
    poetry, mythology, agriculture, public health]
  later:
    - Can you give an example?
    - Say that more simply.
    - Summarize that in three bullet points.
    - What are the objections to that?
    - Tell me more about the last point.
    - What should I read next?

advice:
  frames:
    - "I need advice on {}. I"
    - "Make a plan for {}. My"
    - "What should I know before {} if"
    - "What mistakes do people make when {}, especially"
    - "My friend is {}, and"
    - "Give me a checklist for {} with"
    - "I am worried about {} because"
    - "Suggest five ideas for {} on"
  subjects: [changing careers, asking for a raise, preparing for an interview, managing a team, hiring,
    starting a business, pricing a product, marketing a shop, paying off debt, saving for retirement, buying a house,
    renting a flat, buying a car, moving abroad, planning a trip, planning a wedding, hosting a dinner,
    cooking for a week, baking bread, training for a race, losing weight, recovering from an injury, coping with stress,
    raising a toddler, caring for a parent, adopting a dog, growing vegetables, repairing a bicycle,
    renovating a kitchen, learning a language, learning the piano, studying for exams, writing a thesis,
    speaking in public, taking better photographs]
  later:
    - I have very little time. What matters most?
    - Make that a weekly schedule.
    - What would that cost?
    - I have tried that already. What else?
    - Put it in a table.

writing:
  frames:
    - "Write {} about"
    - "Draft {} in a friendly tone for"
    - "I need {} that"
    - "In under 200 words, write {} on"
    - "Proofread this draft of {}:\n\n"
    - "Outline {} in which"
    - "Give feedback on {} that begins:\n\n"
    - "You are a professional writer. Compose {} for"
  subjects: [an email, a cover letter, a letter of complaint, an apology, a reply to a customer, a product description,
    an advertisement, a press release, a blog post, a newsletter, a social media post, a news report, a review, an essay,
    an abstract, a grant proposal, a business plan, a project update, a meeting agenda, a job posting, a policy,
    a contract clause, a user manual, a lesson plan, a speech, a short story, a fairy tale, a mystery, a poem, a song,
    a dialogue, a film scene]
  later:
    - Make it shorter.
    - Make it more formal.
    - Make it funnier.
    - Give me two other versions.
    - Continue.
    - Add a title and a closing line.

tasks on a text:
  frames:
    - "Summarize this {}:\n\n"
    - "Extract the names, dates and amounts from this {} as JSON:\n\n"
    - "Classify the topic and tone of this {}, and say why:\n\n"
    - "Rewrite this {} in plain words:\n\n"
    - "Read the {} below, and answer the question after it.\n\n"
    - "List the action items in this {}:\n\n"
    - "Turn this {} into a Markdown table:\n\n"
    - "Find any errors in this {}:\n\n"
    - "Write a reply to this {}:\n\n"
    - "Translate this {} into Spanish:\n\n"
    - "Translate this {} into Chinese:\n\n"
    - "Translate this {} into German:\n\n"
  subjects: [article, email, support ticket, chat log, meeting transcript, customer review, invoice, contract,
    earnings report, research abstract, clinical note, bug report, server log, changelog, recipe, résumé,
    job posting, legal notice, forum post, product listing]
  later:
    - Now do it in one sentence.
    - Quote the parts that you relied on.
    - Give the same as YAML.
    - Did you miss anything?
    - What questions does it leave open?

other languages:
  frames: ["{}"]
  subjects: [请解释, 请帮我写, 如何, 为什么, 用 Python 写, 请总结, Explica, ¿Cómo puedo, Escribe un, ¿Por qué, Explique-moi, Comment faire pour,
    Rédige un, Pourquoi, Erkläre mir, Wie kann ich, Schreibe eine, Warum, Explique como, Escreva um, Объясни, Напиши,
    Как, Spiegami, Scrivi un, どうすれば, 次の文章を, 어떻게, 다음 내용을, اشرح, كيف, मुझे बताइए, Jelaskan, Hãy giải thích, Nasıl]
  later: [Say that in English.]
